"""The model's own answers as training data: sampling them, and giving them their rewards."""
