"""Programs that tests/test_simulated_device.py runs, to test the device itself."""
