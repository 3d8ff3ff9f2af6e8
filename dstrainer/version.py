"""The release's number."""

__version__ = "0.1.0"

# Raised whenever the same options would train on other samples or networks. A run keeps the one that it began with.
# 2: rows are packed whole, chats may be split, splits are recognised, multimodal models are loaded whole.
# 3: a folder of clips has manifests, masks and paired videos; Motion and the upsampler follow their methods.
RUN_VERSION = 3
