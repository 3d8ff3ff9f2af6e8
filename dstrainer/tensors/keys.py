"""A tensor's key is `network/name`: its network, and its name in that network's state dict."""

# The network that the tensors of a format without network names belong to.
DEFAULT_NETWORK = "model"


def tensor_key(network: str, name: str) -> str:
    """The key of a network's tensor."""
    return f"{network}/{name}"


def split_key(key: str) -> tuple[str, str]:
    """The network and the tensor's name within it."""
    network, _, name = key.partition("/")
    return network, name
