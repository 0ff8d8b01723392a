"""Videos of drawn walkers, for the tests and the speed benchmark. They are independent of the synthetic generator."""

from dataclasses import dataclass

import cv2
import numpy as np

from workbench.data.alignment import align

WIDTH, HEIGHT = 480, 270  # the scene's coordinates, whatever the video's size
STRIDE_SECONDS = 1.1
SKIN, HAIR, SHOES = (120, 150, 205), (25, 30, 45), (25, 25, 25)
RED, GREEN = (50, 50, 190), (60, 150, 40)


@dataclass
class Walker:
    """A person in side view, who moves through ``waypoints`` of (seconds, x) and stands during ``pause``."""

    waypoints: tuple = ((0, -20), (2, 500))
    height: float = 180
    ground_y: float = 240
    shirt: tuple = RED
    trousers: tuple = (110, 60, 35)
    pause: tuple = (0, 0)

    def draw_frame(self, image, seconds, color=None):
        times, positions = np.transpose(self.waypoints)
        x = np.interp(seconds, times, positions)
        facing = -1 if np.interp(seconds + 0.01, times, positions) < np.interp(seconds - 0.01, times, positions) else 1
        is_standing = self.pause[0] <= seconds < self.pause[1]
        zoom = len(image) / HEIGHT

        def draw_limb(points, thickness, limb_color):
            """``points`` are (forward, up) in body heights."""
            pixels = zoom * (np.array(points) * (facing, -1) * self.height + (x, self.ground_y))
            pixel_thickness = round(thickness * self.height * zoom)
            cv2.polylines(image, [np.int32(16 * pixels)], False, color or limb_color, pixel_thickness, cv2.LINE_AA, 4)

        def extend_limb(origin, angle, length):
            return origin[0] + length * np.sin(angle), origin[1] - length * np.cos(angle)

        hip, shoulder = (0, 0.52), (0.01, 0.79)
        for side, shade in ((0, 0.75), (1, 1)):
            phase = 2 * np.pi * seconds / STRIDE_SECONDS + np.pi * side
            swing, bend = (0.05 - 0.1 * side, 0) if is_standing else (0.42 * np.sin(phase), max(np.cos(phase + 0.5), 0))
            knee = extend_limb(hip, swing + 0.1 * bend, 0.25)
            ankle = extend_limb(knee, swing - 0.8 * bend, 0.24)
            elbow = extend_limb(shoulder, -0.9 * swing, 0.17)
            wrist = extend_limb(elbow, 0.35 - 0.9 * swing, 0.15)
            trousers, sleeve = (tuple(shade * value for value in cloth) for cloth in (self.trousers, self.shirt))
            draw_limb([hip, knee], 0.095, trousers)
            draw_limb([knee, ankle], 0.068, trousers)
            draw_limb([ankle, (ankle[0] + 0.07, ankle[1] - 0.012)], 0.042, SHOES)
            if side:
                draw_limb([shoulder, (0.02, 0.9)], 0.055, SKIN)
                draw_limb([(0, 0.56), (0.01, 0.76)], 0.145, tuple(0.88 * value for value in self.shirt))
                draw_limb([(0.01, 0.945), (0.005, 0.925)], 0.108, HAIR)
                draw_limb([(0.04, 0.925), (0.04, 0.9)], 0.078, SKIN)
                draw_limb([(0.075, 0.915), (0.085, 0.91)], 0.018, SKIN)
                draw_limb([(0.056, 0.933), (0.062, 0.933)], 0.012, HAIR)
            draw_limb([elbow, wrist], 0.045, SKIN)
            draw_limb([shoulder, elbow], 0.058, sleeve)


def draw_frames(walkers, *, seconds=2, rate=25, size=(WIDTH, HEIGHT), pan_speed=0, as_masks=False):
    """Yield BGR frames. The background moves by ``pan_speed`` scene pixels a second."""
    width, height = size
    texture = np.random.default_rng(0).integers(150, 205, (27, 144, 1)) + np.array([0, 8, 12])
    background = cv2.resize(texture.astype(np.uint8), (3 * width, height), interpolation=cv2.INTER_CUBIC)
    for time in np.arange(round(seconds * rate)) / rate:
        offset = round(pan_speed * time * width / WIDTH)
        image = np.zeros((height, width, 3), np.uint8) if as_masks else background[:, offset : offset + width].copy()
        for walker in walkers:
            walker.draw_frame(image, time, (255, 255, 255) if as_masks else None)
        yield image


def write_video(path, frames, *, rate=25, codec="mp4v"):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = None
    for frame in frames:
        writer = writer or cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, frame.shape[1::-1])
        writer.write(frame)
    writer.release()
    return path


def draw_reference_clip():
    """Return the true aligned silhouettes of one stride to the right."""
    frames = draw_frames([Walker(((0, 240),))], seconds=STRIDE_SECONDS, as_masks=True)
    return np.stack([align(np.ascontiguousarray(frame[..., 0])) for frame in frames])
