"""Opens what earlier releases stored. These functions change nothing on disk, and no other module tests a version."""
