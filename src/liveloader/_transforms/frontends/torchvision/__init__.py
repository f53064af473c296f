"""The specs of torchvision's transforms, each of which serves both v1 and v2."""
