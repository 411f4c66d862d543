"""`optimist compare`: tunes each arm with the same budget, reruns its best trial on fresh seeds, and reports."""
