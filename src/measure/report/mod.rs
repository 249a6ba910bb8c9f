//! One self-contained page of a command's results. `docs/measuring.md` says how to read it.

mod chart;
mod gallery;
mod picture;
mod recorder;
mod section;
mod stages;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use self::gallery::Gallery;
pub use self::recorder::Recorder;
pub use self::section::Section;
pub use self::stages::Stages;
use super::figures::Block;

/// The page may load nothing, so no text from a user's file could make it do so.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [u32; 8] = [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000, 0x999999];

#[derive(Default)]
pub struct Page {
    pub title: String,
    /// What ran, and on what.
    pub setting: String,
    pub warnings: Vec<String>,
    /// The verdicts in plain words.
    pub answer: Vec<String>,
    pub sections: Vec<Section>,
    pub profiles: Vec<Stages>,
    /// What the page leaves out, and why.
    pub omission: Option<String>,
    pub gallery: Option<Gallery>,
    /// What the command printed.
    pub figures: Vec<Block>,
}

impl Page {
    pub fn html(&self) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) }
                    p.setting { (self.setting) }
                    @for warning in &self.warnings { p.warning { (warning) } }
                    @for line in &self.answer { p.answer { (line) } }
                    @for section in &self.sections { (section.html()) }
                    @if let Some(gallery) = &self.gallery { (gallery.html()) }
                    @if !self.profiles.is_empty() { (stages::bars(&self.profiles)) }
                    @if let Some(omission) = &self.omission { p.note { (omission) } }
                    h2 { "All figures" }
                    @for block in &self.figures { (typeset(block)) }
                }
            }
        }
    }
}

fn typeset(block: &Block) -> Markup {
    match block {
        Block::Text(text) => html! { p.note { (text) } },
        Block::Table(lines) => html! {
            div.table tabindex="0" {
                table {
                    thead { tr { @for cell in &lines[0] { th scope="col" { (cell) } } } }
                    @for cells in &lines[1..] {
                        tr { th scope="row" { (cells[0]) } @for cell in &cells[1..] { td { (cell) } } }
                    }
                }
            }
        },
    }
}

fn colour(index: usize) -> String {
    format!("#{:06x}", COLOURS[index % COLOURS.len()])
}

fn legend<'a>(entries: impl IntoIterator<Item = (usize, &'a str)>) -> Markup {
    html! { ul.legend { @for (index, name) in entries { li { i style={ "background:" (colour(index)) } {} (name) } } } }
}
