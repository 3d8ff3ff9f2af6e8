"""Lean offload under a user's own loop, which goes on calling DeepSpeed's engine. See `dstrainer.integrations`."""
