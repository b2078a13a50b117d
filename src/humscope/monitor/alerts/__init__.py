"""Delivery of alerts to MQTT brokers and webhooks."""
