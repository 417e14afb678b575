"""What every operation stands on: arrays, formats, devices, random bits and device state."""
