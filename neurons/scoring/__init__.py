"""What a model pays for rows, in bits: as a peer or with its weights at hand; and what that shows."""
