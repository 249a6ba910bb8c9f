"""Models, training and export for the atca inference engine."""
