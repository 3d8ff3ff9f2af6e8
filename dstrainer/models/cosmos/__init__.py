"""NVIDIA's Cosmos-Predict2: text to image, and text, image or video to world."""
