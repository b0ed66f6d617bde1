"""The jobs behind the window, on this machine or another. Every request and result survives JSON."""
