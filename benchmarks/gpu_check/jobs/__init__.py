"""The programs that run on the device, in the scratch environment, and what they share."""
