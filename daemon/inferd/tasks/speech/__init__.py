"""Tasks with sound: transcription and speech. Their libraries are the extra `speech`."""
