"""The fork server imports this, and its ranks inherit the result."""

from preloading import FOR_ANY_RUN, preload

preload([*FOR_ANY_RUN, "peft", "pytest", "diffusers.pipelines.wan.pipeline_wan", "dstrainer.cli"])
