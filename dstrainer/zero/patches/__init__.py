"""Where dstrainer replaces or wraps DeepSpeed's own methods. The engine applies each patch as it starts.

    start_up         ZeRO-1, 2 and 3, and pinning at any stage    allocate no more than the run keeps
    reduction_order  ZeRO-1 and 2, but for a single lean rank     reduce gradients in one order on all ranks
    leaf_modules     ZeRO-3 with leaf modules                     reduce their gradients once they are complete
    call_order       ZeRO-3 on several ranks                      stop if the ranks call different modules
    lean_offload     optimizer offload that is lean               own the gradient from its reduction to the update
    grad_norm        any other optimizer offload                  take the norm without an fp64 copy

`autograd_graph` and `host_gradients` patch nothing, and serve the modules above.

docs/architecture.md follows a gradient through them, from the backward pass to the new weight.

In these modules `wrapper` is DeepSpeed's ZeRO optimizer, which wraps the one that it was given. Keep that name:
tests/zero/test_deepspeed_contract.py finds by it each attribute that the code relies on.
"""
