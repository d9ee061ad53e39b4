cmake_minimum_required(VERSION 3.24)
project(rotdet LANGUAGES CXX)

option(ROTDET_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(ROTDET_OPENMP "Use OpenMP if it is found, and std::thread otherwise" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_SHARED_MODULE_SUFFIX .so)
set(CSRC ${PROJECT_SOURCE_DIR}/rotdet/csrc)

find_package(Threads REQUIRED)
# On macOS, a second OpenMP runtime beside torch's aborts the process.
if(ROTDET_OPENMP AND NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()

function(add_cpu_library name)
  file(GLOB sources CONFIGURE_DEPENDS ${CSRC}/cpu_*.cpp)
  add_library(${name} MODULE ${sources})
  target_compile_options(${name} PRIVATE -Wall -fno-math-errno -fno-trapping-math -fopenmp-simd ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  install(TARGETS ${name} DESTINATION rotdet/lib)
endfunction()

# The same source is built for each vector width; rotdet.geometry.native selects one at load time.
add_cpu_library(rotdet_cpu)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_library(rotdet_avx2 -mavx2 -mfma)
endif()

if(ROTDET_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(ROTDET_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last architecture also includes PTX, which newer GPUs compile just in time.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  add_library(rotdet_cuda MODULE ${CSRC}/cuda_kernels.cu)
  set_target_properties(rotdet_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(rotdet_cuda PRIVATE ${CSRC})
  target_compile_options(rotdet_cuda PRIVATE --extended-lambda)
  install(TARGETS rotdet_cuda DESTINATION rotdet/lib)
endif()

install(FILES dvc.yaml DESTINATION rotdet/templates)
install(DIRECTORY pipelines/ DESTINATION rotdet/templates)
