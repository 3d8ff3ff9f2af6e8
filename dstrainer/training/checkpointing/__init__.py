"""When a run saves, what it saves, and how it resumes."""
