"""Install each build in its own directory, and publish it once it has passed."""
