"""From a row's images to ids, and from an `Image` to pixels. Pillow is imported only once there is an image."""
