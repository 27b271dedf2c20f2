"""The Kafka log. Imported only when a `kafka://` address is opened."""
