"""Making a batch, and taking it apart and putting it together again on its way between processes."""
