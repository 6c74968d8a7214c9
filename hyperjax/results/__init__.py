"""What runs come to: comparisons, model summaries and reports."""
