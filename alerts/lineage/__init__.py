"""What the lineage graph says about failures: their causes, their impact and their place in it."""
