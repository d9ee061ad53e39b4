"""Downloaded and generated data sets."""
