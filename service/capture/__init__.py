"""The capture worker, and the sources that it reads."""
