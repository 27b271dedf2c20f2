"""Files in and out: `file -> rows -> events -> log`, and back."""
