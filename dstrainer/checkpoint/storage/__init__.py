"""Where checkpoint files lie: on local disks, on other ranks' disks, or in a mirror."""
