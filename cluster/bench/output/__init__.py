"""What a measurement shows and saves: progress, tables, plots and warnings."""
