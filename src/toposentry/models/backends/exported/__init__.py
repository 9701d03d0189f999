"""The backend for exported models: ONNX files and `torch.export` programs.

Each format has one module that reads its file without running code, and one that runs its graph. Finding the
layers and pooling their features is the same for both.
"""
