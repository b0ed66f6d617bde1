"""The readers behind `rank_shards`. Each joins the ranks' parts into chunked tensors, and reads no weights to do so."""
