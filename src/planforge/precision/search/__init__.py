"""Finding the fewest layers to lift to a higher precision to meet an accuracy budget."""
