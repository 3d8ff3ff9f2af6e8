"""From a gradient to the new weights: clipping, optimizers over fragments, schedules and EMA."""
