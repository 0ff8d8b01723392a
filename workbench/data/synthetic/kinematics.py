"""A walking body as ellipsoids. Each segment is the convex hull of two consecutive ellipsoids of a chain."""

import math

import torch
from torch import Tensor

from workbench.data.synthetic.noise import Sampler
from workbench.data.synthetic.parameters import Body

Value = Tensor | float
Joint = tuple[Tensor, Value | tuple[Value, Value, Value]]  # a centre, and one radius or three
SIDES = (1, -1)  # left, right


def _compute_pulse(phase: Tensor, peak: Value, width: Value) -> Tensor:
    return torch.exp(-0.5 * (((phase - peak + 0.5) % 1 - 0.5) / width) ** 2)


class Skeleton:
    """Poses ``body`` at each ``phase`` of the stride (0 is left heel strike). ``effort`` is 1 walking and 0 standing.

    ``centres`` is (sequence, frame, segment, end, 3) and ``radii`` is (sequence, 1, segment, end, 3).
    """

    def __init__(self, body: Body, phase: Tensor, effort: Tensor, sampler: Sampler) -> None:
        self._body, self._phase, self._effort, self._sampler = body, phase, effort, sampler
        self._cycle = math.tau * phase
        self._zero = torch.zeros_like(body.girth)
        self._details = iter(body.details.split(1, 1))
        self._centres: list[Tensor] = []
        self._radii: list[Tensor] = []
        self._top_slack = 0.013 * body.top

        pelvis, legs = self._add_legs()
        chest, neck, roll, hip_radii = self._add_trunk(pelvis)
        self._add_head(neck)
        hands = self._add_arms(neck, roll)
        self._add_hems(pelvis, legs, hip_radii)
        self._add_bags(pelvis, chest, hands)
        self.centres = torch.stack(self._centres, 2).unflatten(2, (-1, 2))
        self.radii = torch.stack(self._radii, 2).unflatten(2, (-1, 2))

    def _make_vector(self, x: Value = 0.0, y: Value = 0.0, z: Value = 0.0) -> Tensor:
        parts = (value if isinstance(value, Tensor) else self._zero + value for value in (x, y, z))
        return torch.stack(torch.broadcast_tensors(*parts), dim=-1)

    def _swing_segment(self, degrees: Tensor, length: Tensor, left: Tensor) -> Tensor:
        angle = torch.deg2rad(degrees)
        return self._make_vector(length * angle.sin(), left, -length * angle.cos())

    def _take_factor(self, deviation: float) -> Tensor:
        return (deviation * next(self._details)).exp()

    def _draw_jitter(self, deviation: float, period: float = 20) -> Tensor:
        return deviation * self._sampler.draw_curve(self._phase.shape[1], period)

    def _add_chain(self, *joints: Joint) -> None:
        for index, (centre, radius) in enumerate(joints):
            segment_count = 2 if 0 < index < len(joints) - 1 else 1
            self._centres += [centre.expand(*self._phase.shape, 3)] * segment_count
            self._radii += [
                self._make_vector(*(radius if isinstance(radius, tuple) else (radius,) * 3))
            ] * segment_count

    def _pose_leg(self, side: int, harmonics: list[Tensor]) -> list[Tensor]:
        """Return the hip, knee, ankle, heel and toe, relative to the pelvis."""
        body, effort, vector = self._body, self._effort, self._make_vector
        phase = self._phase + (side < 0) / 2
        angle = math.tau * phase
        amplitude = effort * (1 + side * body.leg_asymmetry + self._draw_jitter(0.02, 13))
        basis = [(2 * angle).cos(), (2 * angle).sin(), (3 * angle).cos(), (3 * angle).sin()]
        terms = [weight * term for weight, term in zip(harmonics, basis * 2, strict=True)]
        swing = 24.5 * body.stride * ((angle + 0.1).cos() - body.hip_harmonic * (2 * angle - 0.5).cos())
        thigh = effort * body.hip_offset + amplitude * (swing + 0.5 * sum(terms[:4]))
        knee_pulse = _compute_pulse(phase, body.knee_phase, body.knee_duration)
        flexion = body.knee_stance * _compute_pulse(phase, 0.14, 0.08) + body.knee_swing * body.stride**0.3 * knee_pulse
        shank = thigh - body.knee_rest - amplitude * (flexion + sum(terms[4:]))
        pitch = body.heel_strike * _compute_pulse(phase, 0, 0.06) - body.push_off * _compute_pulse(phase, 0.66, 0.1)
        pitch = torch.deg2rad(amplitude * pitch)

        hip_width, length = 0.047 * body.hips * body.girth**0.5, body.hip_height - 0.04
        inward = side * (body.step_width + self._draw_jitter(0.005, 13) - hip_width) / 2
        outward = side * (body.circumduction * effort * knee_pulse - body.knee_spread)
        hip = vector(hip_width * 0.09 * body.pelvis_twist * effort * angle.cos(), side * hip_width)
        knee = hip + self._swing_segment(thigh, length * body.thigh_ratio, inward + side * body.knee_spread)
        ankle = knee + self._swing_segment(shank, length * (1 - body.thigh_ratio), inward + outward)
        foot = body.foot_length[..., None] * vector(pitch.cos(), side * torch.deg2rad(body.toe_out).sin(), pitch.sin())
        sole = ankle + 0.024 * vector(pitch.sin(), 0, -pitch.cos())
        return [hip, knee, ankle, sole - 0.1 * foot, sole + 0.66 * foot]

    def _add_legs(self) -> tuple[Tensor, list[list[Tensor]]]:
        body, vector = self._body, self._make_vector
        harmonics = [next(self._details) for _ in range(8)]
        legs = [self._pose_leg(side, harmonics) for side in SIDES]
        # The pelvis is as high as the lowest foot requires, less what the knees absorb.
        clearance = 0.014 - torch.stack([joint[..., 2] for leg in legs for joint in leg[-2:]]).amin(0)
        sway = vector(y=0.011 * body.sway * self._effort * self._cycle.sin())
        pelvis = vector(z=torch.lerp(clearance.mean(1, keepdim=True), clearance, body.bounce)) + sway

        thickness, covers_shin = body.girth**0.8 * body.leg, 1 - body.has_shorts
        slack = 0.016 * body.trousers * (1 - body.has_skirt)
        cuff = 0.022 * body.trouser_cuff * body.trousers**0.5 * (1 - body.has_skirt) * covers_shin
        sizes = [
            0.049 * thickness + slack / 2,
            0.041 * thickness + 0.7 * slack,
            0.031 * thickness + slack * (0.3 + 0.7 * covers_shin),
            0.031 * thickness + (slack * covers_shin + cuff) / 2.5,
            0.019 + cuff,
        ]
        radii = [
            (size * self._take_factor(0.05), 0.96 * size * self._take_factor(0.05), height)
            for size, height in zip(sizes, [*sizes[:4], 0.018], strict=True)
        ]
        for leg in legs:
            planted = zip(leg, (0, 0.5, 1, 1, 1), strict=True)  # the feet do not sway with the pelvis
            hip, knee, ankle, heel, toe = (pelvis + joint - fraction * sway for joint, fraction in planted)
            calf = 0.68 * knee + 0.32 * ankle + vector(-0.005)
            self._add_chain(*zip([hip, (hip + knee) / 2, knee, calf, ankle], radii, strict=True))
            self._add_chain((heel, 0.022 * body.shoe), (toe, (0.022, 0.025 * body.shoe, 0.014 * body.shoe)))
        return pelvis, legs

    def _add_trunk(self, pelvis: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor]]:
        body, vector, factor, slack = self._body, self._make_vector, self._take_factor, self._top_slack
        lean = body.lean + body.lean_swing * self._effort * (2 * self._cycle).cos() + self._draw_jitter(0.4)
        roll = torch.deg2rad(body.tilt + body.trunk_roll * self._effort * self._cycle.sin() + self._draw_jitter(0.3))
        length = 1 - body.hip_height - 2 * body.head - body.neck_length
        spine = length[..., None] * vector(torch.deg2rad(lean).sin(), roll, 1)
        depth, width, hood = body.girth / body.flatness, body.girth**0.75 * body.flatness, body.hood.clamp(min=0)
        belly = pelvis + 0.33 * spine + vector(0.04 * (body.belly - 1) + body.lordosis)
        chest = pelvis + 0.68 * spine + vector(0.04 * (body.chest - 1) - body.stoop / 2)
        neck = pelvis + spine + vector(body.stoop - 0.008)
        hip_radii = (0.064 * depth * body.hips * factor(0.04), 0.096 * width * body.hips * factor(0.025))
        belly_depth, belly_width = 0.063 * depth * body.belly + slack, 0.08 * width * body.belly**0.6 + slack
        self._add_chain(
            (pelvis + vector(-0.008 - body.lordosis / 2, 0, 0.012), (*hip_radii, 0.06)),
            (belly, (belly_depth * factor(0.035), belly_width * factor(0.035), 0.06)),
            (
                chest,
                ((0.064 * depth * body.chest + slack) * factor(0.03), (0.088 * width + slack) * factor(0.03), 0.07),
            ),
            (neck - vector(hood, 0, 0.02), ((0.038 * depth + slack + hood) * factor(0.1), 0.06 * factor(0.1), 0.024)),
        )
        return chest, neck, roll, hip_radii

    def _add_head(self, neck: Tensor) -> None:
        body, vector, factor = self._body, self._make_vector, self._take_factor
        size, hair, collar = body.head, body.hair_volume, body.collar.clamp(min=0)
        nod = torch.deg2rad(body.head_pitch + self._draw_jitter(4))
        height = body.neck_length + size - 0.02 * nod.abs()
        head = neck + vector(body.head_forward + 0.04 * nod, body.head_tilt + self._draw_jitter(0.002), height)
        throat = 0.031 * body.girth**0.6 * body.neck
        self._add_chain((neck, (throat + collar, throat + collar, 0.02 + collar)), (head - vector(0.008), throat))

        skull = (body.head_depth * size + hair, body.head_width * size + hair, 0.78 * size + hair / 2)
        jaw = (0.62 * size * factor(0.08), 0.8 * body.head_width * size * factor(0.06), 0.45 * size)
        chin = head + vector((0.18 - 0.7 * nod) * size, 0, -0.55 * size)
        self._add_chain((head + vector(z=0.22 * size), skull), (chin, jaw))

        # A part that a subject lacks is moved inside the skull, so that every subject has the same segments.
        has_hair, has_bun = (body.hair_length > 0).float(), (body.hair_bun > 0).float()
        hair_end = head + vector((-0.45 * size - 0.15 * body.hair_length) * has_hair, 0, -body.hair_length)
        hair_radii = (0.5 * size, skull[1] * factor(0.12) * (0.3 + 0.7 * has_hair), 0.02)
        self._add_chain((head + vector(-0.1 * size * has_hair, 0, 0.2 * size), skull), (hair_end, hair_radii))
        self._add_chain(
            (head + vector(-size * has_bun, 0, body.hair_bun_height * size * has_bun), body.hair_bun + 1e-3),
            (head + vector(-1.1 * size * has_bun, 0, -0.02), 0.014),
        )
        scale = 0.3 + 0.72 * body.has_scarf
        self._add_chain(
            (head, (scale * skull[0], scale * skull[1], scale * skull[2])),
            (neck - vector(z=0.04), (0.02 + 0.045 * body.has_scarf, 0.02 + 0.07 * body.has_scarf, 0.02)),
        )

    def _add_arms(self, neck: Tensor, roll: Tensor) -> list[Tensor]:
        body, effort, vector, factor = self._body, self._effort, self._make_vector, self._take_factor
        thickness, sleeve, length = body.girth**0.8 * body.arm, 0.6 * self._top_slack * body.sleeve, body.arm_length
        shoulder_radius = (0.03 * thickness + sleeve) * factor(0.06)
        elbow_radius, hand_size = (0.026 * thickness + sleeve) * factor(0.07), factor(0.12)
        hands = []
        for side in SIDES:
            is_bent = body.is_arm_bent[side]
            is_loaded = ((body.bag_sizes[1] + body.bag_sizes[2] > 0) & (body.bag_side == side)).float()
            swing = effort * (side * body.arm_asymmetry + self._draw_jitter(0.1)).exp()
            swing = swing * (1 - 0.6 * is_loaded) * (1 - 0.8 * is_bent)
            angle = self._cycle + math.tau * ((side > 0) / 2 + body.arm_phase)
            shoulder_angle = body.arm_offset + 15 * body.arm_swing * swing * angle.cos()
            flexion = 9 * body.elbow_swing * body.arm_swing**0.5 * swing * (1 + (angle - body.elbow_phase).cos())
            flexion = flexion + body.elbow.clamp(min=2) + is_bent * self._sampler.draw_uniform(15, 90, "subject")
            twist = body.shoulder_width * 0.09 * body.chest_twist * effort * angle.cos()
            tilt = torch.deg2rad(body.shoulder_tilt + body.shoulder_roll * effort * self._cycle.sin()) - roll
            height = side * body.shoulder_width * tilt - body.shoulder_drop - 0.012
            shoulder = neck + vector(twist, side * body.shoulder_width, height)
            spread = side * torch.deg2rad(body.arm_spread * body.girth + body.arm_flare * swing * angle.cos()).sin()
            elbow = shoulder + self._swing_segment(shoulder_angle, 0.53 * length, 0.69 * length * spread)
            spread = 0.2 * spread + side * 0.45 * torch.deg2rad(body.forearm_spread)
            forearm = self._swing_segment(shoulder_angle + flexion, 0.45 * length, length * spread)
            forearm = forearm - vector(y=side * (body.arm_crossing + 0.4 * is_bent) * forearm[..., 0])
            hands.append(elbow + 1.42 * forearm)
            self._add_chain(
                (neck - vector(z=0.012), 0.028),
                (shoulder, shoulder_radius),
                (elbow, elbow_radius),
                (elbow + forearm, 0.018 * thickness + sleeve * body.cuff),
                (hands[-1], (0.018 * hand_size, 0.012 * hand_size, 0.02)),
            )
        return hands

    def _add_hems(self, pelvis: Tensor, legs: list[list[Tensor]], hip_radii: tuple[Tensor, Tensor]) -> None:
        """Add the hem of the top, and the skirt. The legs push both forwards and backwards."""
        body, vector, (depth, width) = self._body, self._make_vector, hip_radii
        top = (body.hem.clamp(max=0.3), self._top_slack + body.hem_flare, 0.04, 0.65)
        skirt = (body.skirt_length.clamp(0.12, 0.47) * body.has_skirt, 0.004, body.skirt_flare, body.skirt_push)
        for length, slack, flare, push in (top, skirt):
            waist, waist_radii = pelvis + vector(z=0.09), (0.88 * depth + slack, 0.85 * width + slack, 0.03)
            rim_radii = (depth + slack, width + slack + flare * length.clamp(min=0), 0.008)
            above_knee, below_knee = (length / 0.24).clamp(0, 1), (length / 0.24 - 1).clamp(0, 1)
            front, back = (
                pelvis + vector(push * above_knee * knee[..., 0].lerp(ankle[..., 0], below_knee) - 0.004, 0, -length)
                for _, knee, ankle, *_ in legs
            )
            if length is top[0]:
                self._add_chain((waist, waist_radii), (front, rim_radii), (back, rim_radii), (waist, waist_radii))
                continue
            # A long skirt is split in two, because the rasterizer limits the height of a segment.
            radii = ((waist_radii[0] + rim_radii[0]) / 2, (waist_radii[1] + rim_radii[1]) / 2, 0.02)
            upper_front, upper_back = ((waist + front) / 2, radii), ((waist + back) / 2, radii)
            rim = ((front, rim_radii), (back, rim_radii))
            self._add_chain((waist, waist_radii), upper_front, *rim, upper_back, (waist, waist_radii))

    def _add_bags(self, pelvis: Tensor, chest: Tensor, hands: list[Tensor]) -> None:
        body, vector = self._body, self._make_vector
        hand = torch.where((body.bag_side > 0)[..., None], hands[0], hands[1])
        hip = pelvis + vector(0.16 * body.bag_offset - 0.11, body.bag_side * 0.125, 0.15 * body.bag_drop**2 - 0.02)
        bags = [
            (chest - vector(0.095 * body.girth, 0, 0.02 + 0.07 * body.bag_drop), (0.05, 0.08, 0.04), 0.055),
            (hip, (0.08, 0.032, 0.025), 0.04),
            (hand - vector(z=0.06 + 0.06 * body.bag_drop), (0.08, 0.028, 0.022), 0.05),
        ]
        for size, (centre, (x, y, z), half_height) in zip(body.bag_sizes, bags, strict=True):
            centre, offset = torch.where((size > 0)[..., None], centre, chest), vector(z=half_height * size)
            radii = (x * size + 1e-3, y * size + 1e-3, z * size + 1e-3)
            self._add_chain((centre + offset, radii), (centre - offset, radii))
