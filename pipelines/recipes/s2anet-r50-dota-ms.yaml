# s2anet-r50-dota-ms: S2A-Net with ResNet-50 on DOTA v1.0, three scales and rotation, 12 epochs. It needs a GPU.
# Follows the authors' multi-scale setting, with the gap and the rotation rule of MMRotate 0.3's multi-scale recipes.
# Expect about 79 mAP from the test server: the authors report 79.42. It has not been run here.
# It trains on val too, so the local score is no measure of accuracy: submit results/submission/test.zip.
data: {source: dota-v1.0}
splits: {train: [train, val], score: [val], predict: [test]}
tile: {gap: 500, scales: [0.5, 1.0, 1.5]}
model: {backbone: resnet50.tv_in1k, pretrained: true}
train: {epochs: 12, batch_size: 8, lr: 0.01}
augment: {rotation: 0.5, upright_classes: [storage-tank, roundabout]}
predict: {merge: official}
