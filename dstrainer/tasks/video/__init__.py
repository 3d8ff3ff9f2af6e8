"""What the video tasks share: files and encoders, flow matching, and sample videos. It is no task itself."""
