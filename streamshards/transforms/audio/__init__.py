"""Sound from audio files and videos."""
