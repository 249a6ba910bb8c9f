//! One quantity over the frames of a rollout, as pictures to one colour scale.

use base64::prelude::{BASE64_STANDARD, Engine};
use colorous::Gradient;
use maud::{Markup, html};

use crate::measure::figures::significant;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Symmetric about zero where the values have both signs.
    Field,
    /// Values from zero up.
    Size,
    /// Whole numbers from zero up.
    Count,
}

pub struct Panel {
    pub title: String,
    pub scale: Scale,
    /// The panel is shown only while the reader picks this channel.
    pub channel: Option<usize>,
    /// Each frame's values, row by row. A rollout that stopped being finite has fewer frames than the others.
    pub frames: Vec<Vec<f32>>,
    /// The least and the greatest value of the colour scale, which panels that are compared share.
    pub extremes: [f64; 2],
}

pub fn extremes<'a>(frames: impl IntoIterator<Item = &'a Vec<f32>>) -> [f64; 2] {
    let values = frames.into_iter().flatten().map(|&value| f64::from(value));
    values.fold([f64::MAX, f64::MIN], |[low, high], value| [low.min(value), high.max(value)])
}

impl Panel {
    fn range(&self) -> (Gradient, f64, f64) {
        let [low, high] = self.extremes;
        match self.scale {
            // A little undershoot does not make a positive field a signed one.
            Scale::Field if high.min(-low) > 0.1 * high.max(-low) => {
                (colorous::RED_BLUE, -high.max(-low), high.max(-low))
            }
            Scale::Field => (colorous::VIRIDIS, low, high),
            Scale::Size => (colorous::INFERNO, 0.0, high),
            Scale::Count => (colorous::CIVIDIS, 0.0, high.max(1.0)),
        }
    }

    /// Draws the frames that are `shown`. A field of one row is also drawn as a curve.
    pub fn figure(&self, [rows, columns]: [usize; 2], shown: &[usize]) -> Markup {
        let (gradient, low, high) = self.range();
        let share = |value: f32| ((f64::from(value) - low) / (high - low).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
        // Red is for positive values.
        let colour = |share: f64| gradient.eval_continuous(if low == -high { 1.0 - share } else { share });
        let palette = Vec::from_iter((0..=255).flat_map(|level| colour(f64::from(level) / 255.0).as_array()));
        let bands = if self.scale == Scale::Count && high < 64.0 { high as u32 + 1 } else { 64 };
        let stops = (0..bands).map(|band| {
            let end = 100.0 * f64::from(band + 1) / f64::from(bands);
            format!("#{:x} 0 {end:.1}%", colour(f64::from(band) / f64::from(bands - 1)))
        });
        let end = |value: f64| if self.scale == Scale::Count { value.to_string() } else { significant(value) };
        html! {
            figure data-channel=[self.channel] {
                figcaption { (self.title) }
                @for (index, values) in shown.iter().filter_map(|&frame| self.frames.get(frame)).enumerate() {
                    div data-frame=(index) {
                        @if rows == 1 {
                            @let point = |(x, &value)| format!("{x}.5,{:.1} ", 97.0 - 94.0 * share(value));
                            svg viewBox={ "0 0 " (columns) " 100" } preserveAspectRatio="none" {
                                polyline points=(String::from_iter(values.iter().enumerate().map(point))) {}
                            }
                        }
                        @let levels = Vec::from_iter(values.iter().map(|&value| (255.0 * share(value)).round() as u8));
                        @let file = png(&levels, [rows, columns], &palette).expect("the sizes agree");
                        img alt=(self.title) src={ "data:image/png;base64," (BASE64_STANDARD.encode(file)) };
                    }
                }
                div.scale style={ "background:linear-gradient(to right," (Vec::from_iter(stops).join(",")) ")" } {}
                div.ends { span { (end(low)) } span { (end(high)) } }
            }
        }
    }
}

fn png(levels: &[u8], [rows, columns]: [usize; 2], palette: &[u8]) -> Result<Vec<u8>, png::EncodingError> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, columns as u32, rows as u32);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette);
    encoder.write_header()?.write_image_data(levels)?;
    Ok(file)
}
