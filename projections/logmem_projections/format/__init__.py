"""What is permanent: events, their encoding and routing, and the values that they may carry."""
