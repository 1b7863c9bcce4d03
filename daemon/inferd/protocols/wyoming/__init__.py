"""The Wyoming protocol, in which Home Assistant has speech transcribed and text spoken."""
