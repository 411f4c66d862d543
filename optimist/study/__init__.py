"""`optimist compare`: tunes each arm alike, repeats the winners on fresh seeds, and reports."""
