"""What the loop trains: batches, summed losses and export."""
