"""Start the ranks, pass host values between them, and notice when one dies."""
