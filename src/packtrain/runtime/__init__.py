"""The process and its hardware: start-up, the device, its memory and the distributed context."""
