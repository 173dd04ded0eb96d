"""The operations that models and caches are made of. Only this package knows the device."""
