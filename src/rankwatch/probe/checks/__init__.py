"""What a rank measures of itself so that the hub can tell whether the ranks agree."""
