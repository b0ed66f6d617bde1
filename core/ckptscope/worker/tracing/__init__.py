"""Runs the user's script in a worker, and sees what each of its lines does. torch is the script's to import."""
