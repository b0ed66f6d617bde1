"""`export --format huggingface`: a folder that from_pretrained loads."""
