from support.supervised import bench

__all__ = ["bench"]
