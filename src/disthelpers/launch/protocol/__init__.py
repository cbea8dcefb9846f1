"""What the coordinator and the agents say to each other, and how it travels."""
