"""The model directory as it is on the disk: its layout, its changes, and how its files were written."""
