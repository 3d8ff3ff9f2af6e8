"""Programs that tests/integration/test_simulated_device.py runs, to test the device itself."""
