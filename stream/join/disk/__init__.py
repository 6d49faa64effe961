"""What the join keeps on disk: the older rows of its queues, in write-once files called segments."""
