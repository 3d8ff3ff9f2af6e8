"""How runs of version 1 read their text, so that one under way resumes with the samples that it began with."""
